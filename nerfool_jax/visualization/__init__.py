"""HTML reports, plots, color maps, videos and tables."""

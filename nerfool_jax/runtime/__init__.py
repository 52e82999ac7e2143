"""The backend: its start-up, its tuning parameters, and sharding over its devices."""

"""Renders and scores adversarial views, and checks for gradient masking and wrong poses."""

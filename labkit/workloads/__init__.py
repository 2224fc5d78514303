"""Encoders, molecules and volumes: the data and models that the benchmark and the lessons share."""

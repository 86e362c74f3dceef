"""Collapsed inference for the hierarchical Dirichlet process topic model."""

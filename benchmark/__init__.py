"""Environments and tools that reproduce the tables and figures of SAR and EAR."""

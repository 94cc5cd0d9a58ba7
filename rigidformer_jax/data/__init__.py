"""Datasets: the reader and writer, download, simulation, import and training windows."""

"""The run files of W&B and SwanLab, read without either package."""

"""What both models need. Nothing here imports the rest of the package."""

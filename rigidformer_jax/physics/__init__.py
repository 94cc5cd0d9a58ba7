"""Laws of motion. Nothing here knows of networks."""

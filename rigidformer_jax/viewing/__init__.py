"""Shows a rollout: as a page for the browser, as pictures, and as a video."""

"""An ordinary Flower app. The lines that add forgetting are marked `# added`."""

"""What this process can find out about itself: its launcher, host, signal handlers and exit status."""

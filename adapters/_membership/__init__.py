"""Who is in the job: launchers, hosts, and what the ranks tell each other through the store."""

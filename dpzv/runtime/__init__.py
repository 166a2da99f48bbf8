"""Running parties: their data, folders, processes and recovery."""

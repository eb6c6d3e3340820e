"""From a message to a durable job: its options, a pure `prepare`, and a writer."""

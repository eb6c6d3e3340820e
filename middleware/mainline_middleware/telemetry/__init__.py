"""What the layers measure, and how it reaches Prometheus and a trace collector."""

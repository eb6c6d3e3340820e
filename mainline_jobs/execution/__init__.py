"""Running one claimed job and producing its outcome. Start with executor.py."""

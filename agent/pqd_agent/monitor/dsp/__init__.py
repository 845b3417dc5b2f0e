"""Signal processing, from sample blocks to cycles."""

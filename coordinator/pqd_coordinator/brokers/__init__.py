"""The embedded broker, and Mosquitto's configuration."""

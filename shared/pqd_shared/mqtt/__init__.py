"""The MQTT client, with its options, certificates and inbox."""

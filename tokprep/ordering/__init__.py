"""The order of documents: units, shuffles and mixes. Each is a stream that can say where it is and start from there."""

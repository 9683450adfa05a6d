"""The TFLite format, on LiteRT and ai-edge-quantizer."""

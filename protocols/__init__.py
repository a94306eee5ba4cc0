"""What processes say to each other: envelopes, frames, the codec, specs and errors. No I/O."""

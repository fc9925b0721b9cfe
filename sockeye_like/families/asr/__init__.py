"""The native speech models: CTC, CTC-CRF, attention and transducer."""

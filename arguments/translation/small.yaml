# A Transformer of about 2.5 million parameters for a corpus of some tens of thousands of pairs.
num_layers: 4
transformer_model_size: 128
transformer_feed_forward_num_hidden: 256
transformer_attention_heads: 4
weight_tying_type: src_trg_softmax

# A Transformer of about 2.6 million parameters, trained in minutes on some tens of thousands of pairs.
num_layers: 4
transformer_model_size: 128
transformer_feed_forward_num_hidden: 256
transformer_attention_heads: 4
transformer_dropout_attention: 0.0
transformer_dropout_act: 0.0

amp: true
amp_level: O2
global_batch_size: 1536  # target tokens
optimizer: muon
optimizer_betas: 0.9:0.98
weight_decay: 0.1
gradient_clipping_type: norm
initial_learning_rate: 0.004
learning_rate_warmup: 200
learning_rate_scheduler_type: linear-decay
max_num_epochs: 7

checkpoint_interval: 400
decode_and_evaluate: 1500
optimized_metric: bleu
keep_last_params: 3

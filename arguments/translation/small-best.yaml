# A Transformer of about 2.6 million parameters, regularized strongly and trained for an hour or two on a CPU.
num_layers: 4
transformer_model_size: 128
transformer_feed_forward_num_hidden: 256
transformer_attention_heads: 4
transformer_dropout_attention: 0.0
transformer_dropout_act: 0.0
transformer_dropout_prepost: 0.2
r_drop: 3

amp: true
amp_level: O2
global_batch_size: 2048  # target tokens
optimizer: muon
optimizer_betas: 0.9:0.98
weight_decay: 0.1
gradient_clipping_type: norm
initial_learning_rate: 0.004
learning_rate_warmup: 200
learning_rate_scheduler_type: linear-decay
max_num_epochs: 28
ema_decay: 0.998

checkpoint_interval: 400
decode_and_evaluate: 1500
optimized_metric: bleu
keep_last_params: 3

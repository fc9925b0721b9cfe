# A Transformer language model for some tens of thousands of sentences, trained in minutes on a CPU.
task: lm
num_layers: 4
transformer_model_size: 128
transformer_feed_forward_num_hidden: 384
transformer_attention_heads: 4
transformer_dropout_attention: 0.1
transformer_dropout_act: 0.0
transformer_dropout_prepost: 0.15
label_smoothing: 0.0

amp: true
amp_level: O2
global_batch_size: 2048  # target tokens
optimizer: muon
optimizer_betas: 0.9:0.98
weight_decay: 0.2
gradient_clipping_type: norm
initial_learning_rate: 0.005
learning_rate_warmup: 100
learning_rate_scheduler_type: linear-decay
max_num_epochs: 10
ema_decay: 0.995

checkpoint_interval: 400
keep_last_params: 3

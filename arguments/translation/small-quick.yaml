# A Transformer of about 2.4 million parameters, trained in minutes on some tens of thousands of pairs.
num_layers: 4:3
transformer_model_size: 128
transformer_feed_forward_num_hidden: 256
transformer_attention_heads: 4
transformer_dropout_attention: 0.0
transformer_dropout_act: 0.0
transformer_dropout_prepost: 0.15

amp: true
amp_level: O2
global_batch_size: 1536  # target tokens
sampled_softmax: 768
optimizer: muon
optimizer_betas: 0.9:0.98
weight_decay: 0.1
gradient_clipping_type: norm
initial_learning_rate: 0.005
learning_rate_warmup: 200
learning_rate_scheduler_type: linear-decay
max_num_epochs: 8

checkpoint_interval: 1500
decode_and_evaluate: 1500
optimized_metric: bleu
keep_last_params: 3

# Transformer-big (Vaswani et al., 2017) in pre-norm form, for millions of pairs.
subword_vocab_size: 32000  # if the text is raw
term_augmentation: 0.03  # the same

num_layers: 6
transformer_model_size: 1024
transformer_feed_forward_num_hidden: 4096
transformer_attention_heads: 16
transformer_dropout_prepost: 0.3

amp: true
amp_level: O2
global_batch_size: 32768  # target tokens
batch_order: packed
optimizer_betas: 0.9:0.98
optimizer_eps: 1e-9
learning_rate_scheduler_type: inv-sqrt-decay
learning_rate_warmup: 4000
initial_learning_rate: 0.03125  # 1 / sqrt(1024), so the peak is 0.0005
max_updates: 300000

checkpoint_interval: 1000
max_num_checkpoint_not_improved: 30
keep_last_params: 5
average_best: 10

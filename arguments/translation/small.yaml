# A Transformer of about 2.4 million parameters, for raw text of some tens of thousands of pairs.
subword: unigram
subword_vocab_size: 8000
byte_fallback: true
text_augmentation: 0.15
term_augmentation: 0.15

num_layers: 4
transformer_model_size: 128
transformer_feed_forward_num_hidden: 256
transformer_attention_heads: 4
transformer_dropout_attention: 0.0
transformer_dropout_act: 0.0
transformer_dropout_prepost: 0.15

global_batch_size: 2048  # target tokens
batch_order: packed
sampled_softmax: 512
optimizer: muon
optimizer_betas: 0.9:0.98
learning_rate_scheduler_type: inv-sqrt-decay
learning_rate_warmup: 400
initial_learning_rate: 0.08  # peaks at 0.08 / sqrt(400) = 0.004
gradient_clipping_type: norm
ema_decay: 0.995

checkpoint_interval: 250
optimized_metric: bleu
max_num_checkpoint_not_improved: 3
checkpoint_improvement_threshold: 0.5
keep_last_params: 3
average_best: 2

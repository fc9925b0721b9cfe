# A small Conformer with CTC over characters, for about an hour of speech in any alphabet and at any sample rate.
task: speech
objective: ctc

num_mel_bins: 40
feature_normalization: utterance
speed_perturbation: 0.1
frequency_masks: 2
frequency_mask_share: 0.15
time_masks: 2

encoder: conformer
subsampling_channels: 32
num_layers: 4
transformer_model_size: 128
transformer_feed_forward_num_hidden: 256
transformer_attention_heads: 4

batch_frames: 4000  # for an update: with several workers, divide it by their number
optimizer: muon
optimizer_betas: 0.9:0.98
weight_decay: 0.1
gradient_clipping_type: norm
gradient_clipping_threshold: 5
initial_learning_rate: 0.003
learning_rate_warmup: 200
learning_rate_scheduler_type: linear-decay
max_num_epochs: 50
ema_decay: 0.998

checkpoint_interval: 400
optimized_metric: wer
keep_last_params: 3

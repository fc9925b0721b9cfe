# The model of ctc.yaml, trained on chunks so that it streams. A model of ctc.yaml can be its --teacher-model.
# It suits about an hour of speech, in any alphabet and at any sample rate.
task: speech
objective: ctc
chunk_frames: 120
chunk_left_context: 32
chunk_right_context: 32
chunk_jitter: 28

subword: bpe
subword_vocab_size: 160
num_mel_bins: 64
feature_normalization: level
speed_perturbation: 0.15
frequency_masks: 2
frequency_mask_share: 0.2
time_masks: 4
noise_share: 0.25
reverberation_share: 0.1
telephone_share: 0.15
microphone_perturbation: 6

encoder: conformer
conformer_norm: batch
subsampling_channels: 24
num_layers: 4
transformer_model_size: 96
transformer_feed_forward_num_hidden: 192
transformer_attention_heads: 4
transformer_dropout_prepost: 0.2
transformer_dropout_attention: 0
transformer_dropout_act: 0

amp: true
amp_level: O2
global_batch_size: 4000  # frames
optimizer: muon
optimizer_betas: 0.9:0.98
weight_decay: 0.1
gradient_clipping_type: norm
gradient_clipping_threshold: 5
initial_learning_rate: 0.01
learning_rate_warmup: 100
learning_rate_scheduler_type: linear-decay
max_num_epochs: 100
ema_decay: 0.998

checkpoint_interval: 400
optimized_metric: wer
keep_last_params: 3

# A profile is a named set of parameter values. It lists only what differs from the notebook's defaults.

autoencoder:
  quick:
    cost: under a minute on 2 cores; embedded digits, no network
    values: {}
  study:
    cost: about 2 hours on 2 cores; full MNIST, up to 100 epochs
    values: &study
      dataset: mnist
      digits: [0, 1, 2, 3, 4, 5, 6, 7, 8, 9]
      bottlenecks: [2, 4, 8, 16, 32, 64, 128, 256, 512, 798]
      max_epochs: 100
      batch_size: 128
      focus: 32
      extra_seeds: [1, 2]
      with_dense: true
      long_digits: [8]
  paper:
    cost: up to five times the study, meant for a GPU; full MNIST, up to 500 epochs
    values:
      <<: *study
      max_epochs: 500
      long_digits: []

better_novelty:
  quick:
    cost: under a minute on 2 cores; embedded digits, no network
    values: {}
  study:
    cost: over an hour on 2 cores; full MNIST, Fashion-MNIST and CIFAR-10, and one pretrained network
    values: &better_novelty
      dataset: mnist
      digits: [0, 1, 2, 3, 4, 5, 6, 7, 8, 9]
      seeds: [0, 1, 2]
      models: [paper, wide, denoising, vae, pixels, gradients, straightened]
      too_wide: [798]
      groups: [0, 5]
      group_models: [paper, wide, pixels, straightened]
      transfer_datasets: [fashion-mnist]
      natural: [cifar10]
      natural_models: [paper, wide, pixels, gradients, straightened, vit_small_patch14_dinov2.lvd142m]
  paper:
    cost: meant for a GPU; the study, and a larger pretrained network on CIFAR-10, whose first seed alone takes about 7 hours on 2 cores without the mirror average
    values:
      <<: *better_novelty
      large_models: [vit_base_patch14_dinov2.lvd142m]

simulation:
  quick:
    cost: under a minute on 2 cores; 200 points a class
    values: {}
  study: &simulation
    cost: about 5 minutes on 2 cores; 1,000 points a class, up to 2,500 dimensions
    values:
      dimensions: [10, 50, 100, 200, 400, 600, 800, 900, 1000, 1100, 1500, 2000, 2500]
      radius: 8
      n_train: 1000
      seeds: [0, 1, 2, 3, 4]
      focus: 1000
      radii: [4, 6, 10, 12, 16]
      train_sizes: [250, 500, 2000, 4000]
      shapes: [correlated, skewed, uneven]
      shape_dimensions: [100, 400, 1000]
  paper: *simulation

layer_ensembles:
  quick:
    cost: under a minute on 2 cores; a small CNN on the embedded digits
    values: {}
  study:
    cost: meant for a GPU (each main ResNet-18 takes 7 minutes on an H200); days on 2 cores
    values:
      <<: &cifar
        known: cifar10
        unknown: [cifar100, svhn]
        n_tune: 1000
        width: 64
        epochs: 100
        optimiser: sgd
        mirror: true
        validation: ["imagenette:0", "imagenette:2-5", "imagenette:7-9"]  # without its dog and its truck
      backbone: resnet18
      short_epochs: 18
      muon_seeds: [0]
      narrow_seeds: [1, 2]
      sgd_seeds: [1]
      pretrained: [vit_small_patch14_dinov2.lvd142m]
      pretrained_seeds: [0]
      large_pretrained: [vit_base_patch14_dinov2.lvd142m]
      seeds: [0, 1]
      outside: true
      untuned_seeds: [1]
      controls: [outside, short, short_no_decay, no_decay, rotations]
      control_seeds: [0]
  paper:
    cost: meant for a GPU; ResNet-101 by SGD for 100 epochs, on all of CIFAR-10
    values:
      <<: *cifar
      backbone: resnet101

last_layer:
  quick:
    cost: under a minute on 2 cores; a small CNN on the embedded digits
    values: {}
  study:
    cost: about 90 minutes on 2 cores; two pretrained networks on 3,500 photographs
    values:
      known: imagenette
      unknown: [imagewoof, imagenet-other, dtd]
      backbones: [resnet50.a1_in1k, efficientnet_b3.ra2_in1k]
      splits: 20
  paper:
    cost: meant for a GPU; 50 ImageNet classes and three unknown sets, which you download
    values:
      known: imagenet:0-49
      unknown: [imagenet-2010, imagenet-o, places365]
      backbones: [resnet101.tv_in1k, efficientnet_b3.ra2_in1k]
      n_tune: 500
      splits: 20
      shrink: false

capsule_transfer:
  quick:
    cost: under a minute on 2 cores; narrow networks, briefly, on the embedded digits
    values: {}
  study:
    cost: about 7 hours on 2 cores; width 64 on the authors' sets at two learning rates, and narrow networks on matched sets of full MNIST
    values:
      <<: &narrow
        dataset: mnist
        seeds: [0, 1, 2]
        cnn_width: 32
        pre_steps: 8000
        post_steps: 1000
        warmup: 1000
        n_test: 500
      architectures: [cnn, capsnet, memo]
      equal_cost: true
      cnn_width: 64
      capsnet_width: 64
      memo_width: 64
      memo_rate: 0.00025  # of the two rates, the one with the better validation accuracy
      injections: [1, 10, 50, 100, full]
      tried_rates: [0.00025]
      matched_injections: &injections [1, 5, 10, 50, 100, 500, 1000, 5000, full]
  paper:
    cost: meant for a GPU; the paper's widths and batches
    values:
      <<: &wide
        dataset: mnist
        seeds: [0, 1, 2]
        cnn_width: 256
        capsnet_width: 256
        memo_width: 256
        batch_size: 128
        pre_steps: 13000
        post_steps: 2000
        warmup: 1000
        n_test: 500
      architectures: [cnn, capsnet, memo]
      injections: *injections
      equal_cost: true
      tried_rates: [0.00025]
      matched_injections: *injections

capsule_controls:
  quick:
    cost: under a minute on 2 cores; three variants, briefly, on the embedded digits
    values: {}
  study:
    cost: narrow networks on full MNIST, about 4 hours on 2 cores after capsule_transfer's study; and a large residual network, meant for a GPU
    values:
      <<: *narrow
      variants:
        - cnn
        - cnn_margin
        - cnn_sigmoid
        - cnn_reset
        - capsnet
        - capsnet_no_routing
        - capsnet_no_decoder
        - capsnet_reset
        - capsnet_no_spare
        - memo
        - memo_all_ten
        - memo_dense
        - memo_no_warmup
        - cnn_mismatched
        - capsnet_mismatched
      one_seed: [cnn_other_digit, capsnet_two_digits, capsnet_other_digit]
      start_variants: &start_variants [cnn, cnn_reset_output, cnn_margin, cnn_length, cnn_direct, cnn_direct_length, capsnet, capsnet_no_squash, capsnet_logit]
      start_seeds: [0, 1, 2]
      start_width: 32
      residual_seeds: [0, 1]
      residual_width: 192
      residual_steps: 8000
      residual_after: 300
      authors_test_seeds: [0, 1, 2]
  paper:
    cost: meant for a GPU; the paper's widths and batches
    values:
      <<: *wide
      variants:
        - cnn
        - cnn_margin
        - cnn_sigmoid
        - cnn_reset
        - capsnet
        - capsnet_no_routing
        - capsnet_no_decoder
        - capsnet_reset
        - capsnet_no_spare
        - memo
        - memo_all_ten
        - memo_dense
        - memo_no_warmup
        - cnn_mismatched
        - capsnet_mismatched
        - memo_mismatched
      one_seed: [cnn_other_digit, capsnet_two_digits, capsnet_other_digit]
      mismatched_examples: [1, 10, 50]
      start_variants: *start_variants
      start_seeds: [0, 1, 2, 3, 4]
      start_width: 256
      residual_seeds: [0, 1, 2]
      residual_width: 256
      residual_steps: 30000
      residual_after: 300
      authors_test_seeds: [0, 1, 2]

your_images:
  quick:
    cost: seconds on the embedded digits; some minutes for 1,000 photographs on 2 cores
    values: {}
  study: &your_images
    cost: about 15 minutes on 2 cores; also checks the detector on 4,100 photographs
    values:
      study_defects: [tiles]
      study_unknown: [dtd, imagewoof]
      study_backbones: [auto]
  paper: *your_images

your_model:
  quick: &your_model
    cost: under a minute on the embedded digits; otherwise one pass of your model over each set
    values: {}
  study: *your_model
  paper: *your_model

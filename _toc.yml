# `ood book` gathers book/ and the executed notebooks/ into one folder, so these names have no path.
format: jb-book
root: index
parts:
  - caption: Before you start
    chapters:
      - file: background
  - caption: "Part I: Can an autoencoder spot an unknown digit?"
    chapters:
      - file: autoencoder
      - file: better_novelty
  - caption: "Part II: Does LOF beat Mahalanobis?"
    chapters:
      - file: simulation
      - file: layer_ensembles
      - file: last_layer
  - caption: "Part III: Do capsules learn a new digit sooner?"
    chapters:
      - file: capsule_transfer
      - file: capsule_controls
  - caption: In practice
    chapters:
      - file: your_model
      - file: your_images
      - file: what_to_use
  - caption: Assignments
    chapters:
      - file: ood1_metrics
      - file: ood2_dimensions
      - file: ood3_layers
      - file: ood4_capsules
      - file: ood5_patches
      - file: teaching
  - caption: Reference
    chapters:
      - file: manual
      - file: runs
      - file: screening
      - file: datasets
      - file: library
      - file: evaluation
      - file: results
      - file: clusters
      - file: cache
      - file: parameters
      - file: extending
      - file: api
      - file: speed
      - file: status
      - file: glossary
      - file: bibliography

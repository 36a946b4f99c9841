title: ood-book
author: The ood-book authors
copyright: "2027"
only_build_toc_files: true
exclude_patterns: [_build]
bibtex_bibfiles: [references.bib]

execute:
  execute_notebooks: "off"  # papermill has already executed them

parse:
  myst_enable_extensions: [colon_fence, dollarmath]

html:
  home_page_in_navbar: true

sphinx:
  recursive_update: true
  config:
    extensions:  # replaces Jupyter Book's list, whose sphinx_thebe raises a script error on every page
      - sphinx_togglebutton
      - sphinx_copybutton
      - myst_nb
      - jupyter_book
      - sphinx_comments
      - sphinx_external_toc
      - sphinx_design
      - sphinx_book_theme
      - sphinxcontrib.bibtex
      - sphinx-mathjax-offline
      - ood.cli.generated_pages.sphinx_extension
    autodoc_default_options: {undoc-members: true}
    autodoc_inherit_docstrings: false  # otherwise `forward` would carry PyTorch's text
    autodoc_member_order: bysource
    autodoc_preserve_defaults: true
    autodoc_typehints: none
    add_module_names: false
    toc_object_entries_show_parents: hide
    bibtex_reference_style: author_year
    html_context: {default_mode: auto}  # otherwise the theme logs an error on a first visit
    html_domain_indices: false  # no page that only lists the modules
    html_title: ood-book
    html_theme_options:
      navbar_persistent: []  # otherwise the theme's menu button is dead on phones
    myst_heading_anchors: 3
    nb_code_prompt_show: Show the code
    nb_code_prompt_hide: Hide
    nb_merge_streams: true
    nb_output_stderr: remove  # such as Matplotlib's note that it is building its font cache
    nb_render_markdown_format: myst

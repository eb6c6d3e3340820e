# `make docs` builds this. The site loads nothing from another host.
site_name: Mainline Jobs
site_description: Background jobs on Dramatiq and PostgreSQL, where one kind of job can never starve another
site_dir: build/site
strict: true

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

hooks:
  - scripts/docs/generated_pages.py
  - scripts/docs/repository_links.py

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.indexes, navigation.sections, navigation.tabs, search.highlight, toc.follow]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default, primary: teal}
    - {media: "(prefers-color-scheme: dark)", scheme: slate, primary: teal}

extra_css: [site.css]

markdown_extensions:
  - admonition
  - tables
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      # The same anchors as a repository's viewer makes, so that a link works in both.
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}

plugins:
  - search:
      separator: '[\s\-,:!=\[\]()"`/]+|\.(?!\d)'
  - mkdocstrings:
      handlers:
        python:
          paths: [., middleware]
          options:
            preload_modules: [mainline_middleware]
            extensions: [scripts/docs/bound_methods.py]
            docstring_section_style: list
            docstring_options:
              returns_multiple_items: false
              returns_named_value: false
              warn_missing_types: false
              warn_unknown_params: false  # What `**options` takes is listed under Args.
            filters: ["!^_"]
            heading_level: 3
            line_length: 80
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_overloads: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false

nav:
  - Home: README.md
  - Tutorial: tutorial.md
  - How-tos:
      - how-to/README.md
      - Define and send jobs:
          - how-to/routing.md
          - how-to/sending.md
          - how-to/transactions.md
          - how-to/async.md
          - how-to/sql.md
          - how-to/context.md
          - how-to/testing.md
          - how-to/local.md
      - Choose when jobs run:
          - how-to/ordering.md
          - how-to/schedules.md
          - how-to/limits.md
          - how-to/tenants.md
      - Avoid repeated work:
          - how-to/unique.md
          - how-to/idempotency.md
          - how-to/debounce.md
          - how-to/batches.md
      - Build workflows:
          - how-to/workflows.md
          - how-to/steps.md
          - how-to/snooze.md
      - Deploy:
          - how-to/workers.md
          - how-to/deploying.md
          - how-to/upgrading.md
          - how-to/renaming.md
          - how-to/shards.md
      - Operate:
          - how-to/operating.md
          - how-to/dashboard.md
          - how-to/control.md
          - how-to/monitoring.md
          - how-to/planning.md
      - Protect data:
          - how-to/audit.md
          - how-to/encryption.md
          - how-to/retention.md
      - Integrate or migrate:
          - how-to/django.md
          - how-to/middleware.md
          - how-to/ecosystem.md
          - how-to/from-celery.md
          - how-to/from-dramatiq-pg.md
  - Explanations:
      - explanation/guarantees.md
      - explanation/comparison.md
      - explanation/history.md
      - explanation/reference-app.md
      - performance.md
      - chaos.md
      - internals.md
  - Reference:
      - reference/api.md
      - reference/commands.md
      - reference/metrics.md
      - reference/doctor.md
      - reference/patches.md
      - reference/glossary.md
      - repository/CHANGELOG.md
      - repository/CONTRIBUTING.md

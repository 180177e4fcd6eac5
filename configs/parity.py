# Add this file to the `_base_` of your own deploy config, and mmdeploy's tools/deploy.py runs the parity stages.
# If that config sets `custom_imports` itself, its list replaces this one: add 'mmdeploy_parity.hooks' to it.
custom_imports = dict(imports=['mmdeploy_parity.hooks'])

# With nothing set, the stages that fit the backend compare on the export image. docs/settings.md has every key:
#     parity_config = dict(images='data/val/', accept=['keep_ratio_dropped'])
parity_config = dict()

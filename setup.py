from pathlib import Path

from setuptools import find_packages, setup

# What `tensors` needs besides the toolkit. From 4.12, OpenCV would bring NumPy 2, which the toolkit refuses.
TENSORS = ['onnx', 'onnxruntime', 'opencv-python<4.12', 'pycocotools']

setup(
    name='mmdeploy_parity',
    version='0.1.0',
    description='Check that a model converted with mmdeploy still gives the results it gave in PyTorch.',
    long_description=(Path(__file__).parent / 'README.md').read_text(encoding='utf-8'),
    long_description_content_type='text/markdown',
    python_requires='>=3.9',
    packages=[
        *find_packages(include=['mmdeploy_parity', 'mmdeploy_parity.*']),
        'mmdeploy_parity.configs',
        'mmdeploy_parity.configs._base_',
    ],
    package_dir={'mmdeploy_parity': 'mmdeploy_parity', 'mmdeploy_parity.configs': 'configs'},
    package_data={
        'mmdeploy_parity': [
            'py.typed',
            'report/templates/*',
            'programs/handout/*.jinja',
            'runtimes/rknn/*.jinja',
            '*.json',
        ]
    },
    # torch, mmcv, mmdet and mmdeploy are left out on purpose: their pins conflict with the RKNN toolkit's,
    # and pip must not replace the builds that work on the user's machine.
    install_requires=[
        'charset-normalizer>=3',
        'filelock',
        'jinja2>=3',
        'numpy',
        'packaging',
        'pillow>=9.2',
        'psutil',
        'pydantic>=2',
        'pyyaml',
        'rich>=13',
        'scipy>=1.6',
    ],
    extras_require={
        'tensors': TENSORS,
        # The toolkit's pins can replace torch and NumPy. `mmdeploy-parity install-rknn` keeps it apart.
        'rknn': [*TENSORS, 'rknn-toolkit2>=2.3'],
    },
    entry_points={'console_scripts': ['mmdeploy-parity = mmdeploy_parity.cli.main:run_program']},
)

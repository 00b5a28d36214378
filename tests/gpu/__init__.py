"""What scripts/test-gpu runs. No file here is a pytest test: tests/node/test_gpu_script.py has those."""

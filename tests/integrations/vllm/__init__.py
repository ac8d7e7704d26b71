"""Tests of `tensorway.vllm`."""

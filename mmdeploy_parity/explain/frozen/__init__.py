"""What a trace has frozen in a plain module. Needs no OpenMMLab package.

PyTorch imitates the file: it runs in train mode, forgets its state, loses a write, or gives Python the answers that
the export's example gave. A search finds the imitation with which it computes what the file does.
"""

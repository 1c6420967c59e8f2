# Readers generated from the FlatBuffers schemas of ExecuTorch's files.

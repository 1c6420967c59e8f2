#version 450
// Replaces each float with the half that packHalf2x16 makes of it, in both halves of the word.

layout(local_size_x = 1) in;
layout(std430, binding = 0) buffer Words { uint words[]; };

void main() { words[gl_WorkGroupID.x] = packHalf2x16(vec2(uintBitsToFloat(words[gl_WorkGroupID.x]))); }

// Zig's libc++ is linked into the program, so it does not mark what each macOS lacks. Apple's does.
#undef _LIBCPP_HAS_VENDOR_AVAILABILITY_ANNOTATIONS
#define _LIBCPP_HAS_VENDOR_AVAILABILITY_ANNOTATIONS 1
// And as in MSVC's library, no iterator is a pointer.
#define _LIBCPP_ABI_USE_WRAP_ITER_IN_STD_ARRAY
#define _LIBCPP_ABI_USE_WRAP_ITER_IN_STD_STRING_VIEW

/* Marks what the library exports. */
#ifndef PUMICE_EXPORT_H
#define PUMICE_EXPORT_H

#if !defined(_WIN32)
#define PUMICE_API __attribute__((visibility("default")))
#define PUMICE_EXCEPTION PUMICE_API
#else
#ifdef PUMICE_BUILDING
#define PUMICE_API __declspec(dllexport)
#else
#define PUMICE_API __declspec(dllimport)
#endif
/* Windows matches the types of exceptions by their names. */
#define PUMICE_EXCEPTION
#endif

#endif

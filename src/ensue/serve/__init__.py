"""The shared cache as an HTTP server, for Ensue, Gradle, Bazel and ccache."""

"""The Python halves of cjson, cmsgpack and struct."""

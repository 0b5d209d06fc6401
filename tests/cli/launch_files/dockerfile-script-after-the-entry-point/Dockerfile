FROM local/llama.cpp:server-cuda
COPY fetch-and-serve.sh /app/
CMD ["/app/fetch-and-serve.sh"]

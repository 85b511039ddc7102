"""The OpenAI API. Only `app` and `running` need FastAPI and uvicorn; `exchange` needs neither."""

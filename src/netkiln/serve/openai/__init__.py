"""OpenAI's API, as a translation to and from the text back ends' requests and responses."""

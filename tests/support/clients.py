"""The real SDKs' clients, with dummy credentials, for a server on loopback."""

import functools
import os
import ssl
from unittest import mock

_NO_AWS_SETTINGS = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
}


@functools.cache
def no_certificates():
    """Loading the usual ones for each client would take most of the tests' time."""
    return ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)


def openai_client(url):
    import openai

    http = openai.DefaultHttpxClient(verify=no_certificates(), trust_env=False)
    return openai.OpenAI(base_url=url, api_key="none", max_retries=0, http_client=http)


def anthropic_client(url):
    import anthropic

    http = anthropic.DefaultHttpxClient(verify=no_certificates(), trust_env=False)
    return anthropic.Anthropic(base_url=url, api_key="none", max_retries=0, http_client=http)


def gemini_client(url):
    from google import genai

    plain = {"verify": no_certificates(), "trust_env": False}
    options = {"base_url": url, "client_args": plain, "async_client_args": plain | {"ssl": no_certificates()}}
    return genai.Client(vertexai=False, api_key="none", http_options=options)


@functools.cache
def _aws_session():
    from botocore.session import Session

    return Session()


def bedrock_client(url):
    """boto3's clients are botocore's."""
    from botocore.config import Config

    with mock.patch.dict(os.environ, _NO_AWS_SETTINGS):
        return _aws_session().create_client(
            "bedrock-runtime",
            region_name="us-east-1",
            endpoint_url=url,
            aws_access_key_id="none",
            aws_secret_access_key="none",
            config=Config(retries={"total_max_attempts": 1}, proxies={}),
        )

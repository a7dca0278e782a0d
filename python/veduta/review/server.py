"""The review page's HTTP server, on loopback only.

Other sites in the same browser, and other accounts on the machine, can reach loopback too. So every
path begins with a secret token, the Host header must name loopback, and a POST must come from this
origin. Photos are served by their index in the review, never by a path.
"""

import logging
import secrets
import threading
from collections.abc import Callable
from pathlib import Path

import flask
import waitress
from werkzeug.exceptions import HTTPException

from veduta.review import responses
from veduta.review.responses import Json
from veduta.review.session import Review
from veduta.runtime.parallel import limit_threads

_SECURITY_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data:; frame-ancestors 'none'",
    "Cache-Control": "no-store",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
    "Cross-Origin-Resource-Policy": "same-origin",
}
_MAX_BODY_BYTES = 1_000_000


class ReviewServer:
    """It binds `port` on construction, and responds at `url` once `serve_forever` is called."""

    def __init__(self, review: Review, port: int = 0) -> None:
        self._review, self._token = review, secrets.token_urlsafe(18)
        self._evidence_renderer = responses.EvidenceRenderer(review)
        self._encoding_lock, self._encoding_error = threading.Lock(), ""
        logging.getLogger("waitress").setLevel(logging.ERROR)  # it warns whenever requests queue
        self._http_server = waitress.create_server(
            self._create_app(),
            host="127.0.0.1",
            port=port,
            threads=6,
            max_request_body_size=_MAX_BODY_BYTES,
        )
        port = self._http_server.effective_port
        self._allowed_hosts = f"127.0.0.1:{port}", f"localhost:{port}"
        self.url = f"http://127.0.0.1:{port}/{self._token}/"

    def serve_forever(self) -> None:
        """Serve until Ctrl-C, while a background thread encodes the photos."""
        self._start_encoding()
        self._http_server.run()

    def _start_encoding(self) -> None:
        threading.Thread(target=self._encode_photos, daemon=True).start()

    def _encode_photos(self) -> None:
        with self._encoding_lock:
            try:
                if not self._review.is_encoded:
                    list(self._review.encode())
            except (ValueError, OSError, ImportError) as error:
                self._encoding_error = str(error)
                logging.getLogger("veduta").error("Error: %s", error)

    def _authorise_request(self) -> None:
        request = flask.request
        token = request.path.split("/")[1].encode("utf-8", "replace")
        origin = request.headers.get("Origin")
        if not (
            request.host in self._allowed_hosts
            and (origin == f"http://{request.host}" or (origin is None and request.method == "GET"))
            and secrets.compare_digest(token, self._token.encode())
        ):
            flask.abort(403, "Open the address that 'veduta review' printed.")

    def _get_photo(self, index: object) -> Path:
        if type(index) is not int or not 0 <= index < len(self._review.photos):
            flask.abort(404, "There is no such photo.")
        return self._review.photos[index]

    def _dispatch_action(self, action: str) -> Json:
        """Run `action` with the request's JSON body, and return its result and the new state."""
        review, body = self._review, flask.request.get_json()

        def get_photos() -> list[Path]:
            return list(map(self._get_photo, body["photos"]))

        def finish_review() -> list[str]:
            outputs = review.finish(body["folders"] != "none", body["folders"] == "links")
            return [str(path.absolute()) for path in outputs if path]

        handlers: dict[str, Callable[[], object]] = {
            "state": lambda: None,
            "round": lambda: responses.build_round_sections(review),
            "class": lambda: responses.build_class_sections(review, body["name"]),
            "like": lambda: responses.build_similar_sections(review, body["number"]),
            "about": lambda: responses.describe_photo(review, body["number"]),
            "label": lambda: review.label(get_photos(), body["name"]),
            "skip": lambda: review.skip(get_photos()),
            "add": lambda: review.add_class(body["name"]),
            "rename": lambda: review.rename(body["name"], body["to"]),
            "ignore": lambda: review.ignore(body["box"]),
            "undo": review.undo,
            "finish": finish_review,
        }
        if action not in handlers:
            flask.abort(404, "There is no such action.")
        with review.lock, limit_threads(review.n_jobs):
            previous_boxes = review.ignored
            result = handlers[action]()
            if review.ignored != previous_boxes:
                self._start_encoding()
            state = responses.describe_session(review) | {"fault": self._encoding_error}
            return {"result": result, "state": state}

    def _create_app(self) -> flask.Flask:
        prefix = f"/{self._token}"
        app = flask.Flask(__name__, static_url_path=f"{prefix}/static")
        app.before_request(self._authorise_request)
        app.post(f"{prefix}/<action>")(self._dispatch_action)

        @app.after_request
        def add_security_headers(response: flask.Response) -> flask.Response:
            for name, value in _SECURITY_HEADERS.items():
                response.headers.setdefault(name, value)
            return response

        @app.errorhandler(HTTPException)
        def handle_http_error(error: HTTPException) -> tuple[Json, int]:
            return {"error": error.description}, error.code or 400

        @app.errorhandler(ValueError)
        @app.errorhandler(OSError)
        @app.errorhandler(KeyError)
        @app.errorhandler(TypeError)
        @app.errorhandler(OverflowError)
        def handle_action_error(error: Exception) -> tuple[Json, int]:
            message = f"{error} is missing" if isinstance(error, KeyError) else str(error)
            return {"error": message}, 400

        @app.errorhandler(RecursionError)
        def handle_recursion_error(error: RecursionError) -> tuple[Json, int]:
            return {"error": "the request's JSON is nested too deeply"}, 400

        @app.get(f"{prefix}/")
        def serve_page() -> flask.Response:
            return app.send_static_file("page.html")

        @app.get(f"{prefix}/thumbnail/<int:index>")
        def serve_thumbnail(index: int) -> flask.Response:
            content = responses.get_thumbnail(self._get_photo(index))
            headers = {"Cache-Control": "private, max-age=600"}
            return flask.Response(content, headers=headers, mimetype="image/jpeg")

        @app.get(f"{prefix}/photo/<int:index>")
        def serve_photo(index: int) -> flask.Response:
            content = responses.encode_jpeg(self._get_photo(index))
            return flask.Response(content, mimetype="image/jpeg")

        @app.get(f"{prefix}/evidence/<int:index>")
        def serve_evidence(index: int) -> flask.Response:
            content = self._evidence_renderer.render_page(self._get_photo(index))
            # A report declares its own, stricter policy.
            headers = {"Content-Security-Policy": "frame-ancestors 'self'"}
            return flask.Response(content, headers=headers)

        return app

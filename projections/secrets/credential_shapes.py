"""Credentials that are known by their look or their place, whatever name they go under."""

QUOTE = r"""\\{0,7}["']"""
# Between the words of a command: as typed, or as `subprocess` prints its list of arguments.
_GAP = rf"(?: |{QUOTE}, ?)(?:{QUOTE})?"
_UP_TO = r"""[^\n|;&]{0,120}?[ '"]"""
_ARGUMENT = r"""([^\s'"\\$-][^\s'"\\]*)"""
_QUOTED = rf"""b?{QUOTE}((?:[^"'\\\n]|\\++[^"'\n])++)"""

# (what the lower-cased text must hold, the pattern). Group 1, if there is one, is the secret part.
SHAPES = (
    (
        "sk-",
        r"sk-(?:(?:proj|ant|or|svcacct|admin|live|test)-[\w-]{3,}|(?=[\w-]{0,40}?[A-Za-z0-9]{14})[\w-]{16,})",
    ),
    ("fc_", r"fc_(?![0-9a-f]{43})[\w-]{43}(?![\w-])"),
    ("fct_", r"fct_[0-9a-f]{48}"),
    ("k_live_", r"[sr]k_live_\w{8,}"),
    ("k_test_", r"[sr]k_test_\w{8,}"),
    ("whsec_", r"whsec_[\w+/=]{16,}"),
    *((f"gh{kind}_", rf"gh{kind}_[A-Za-z0-9]{{20,}}") for kind in "pousr"),
    ("github_pat_", r"github_pat_\w{20,}"),
    ("glpat-", r"glpat-[\w-]{16,}"),
    ("xox", r"xox[abeprsocd](?:\.xox[bp])?-[A-Za-z0-9-]{10,}"),
    ("xapp-", r"xapp-\d-[A-Za-z0-9-]{10,}"),
    ("akia", r"AKIA[A-Z0-9]{16}(?![A-Za-z0-9])"),
    ("asia", r"ASIA(?=[A-Z]{0,15}\d)[A-Z0-9]{16}(?![A-Za-z0-9])"),
    ("absk", r"ABSK[A-Za-z0-9+/]{100,}=*"),
    ("aiza", r"AIza[\w-]{30,40}(?![\w+-])"),
    ("ya29.", r"ya29\.[\w.-]{20,}"),
    ("gocspx-", r"GOCSPX-[\w-]{20,}"),
    ("hf_", r"hf_[A-Za-z0-9]{30,}"),
    ("gsk_", r"gsk_[A-Za-z0-9]{30,}"),
    ("xai-", r"xai-[A-Za-z0-9]{40,}"),
    ("pplx-", r"pplx-[A-Za-z0-9]{30,}"),
    ("r8_", r"r8_[A-Za-z0-9]{35,}"),
    ("nvapi-", r"nvapi-[\w-]{40,}"),
    ("tvly-", r"tvly-[\w-]{24,}"),
    ("lsv2_", r"lsv2_(?:pt|sk)_\w{24,}"),
    ("npm_", r"npm_[A-Za-z0-9]{36,}"),
    ("pypi-age", r"pypi-AgE[\w-]{40,}"),
    ("shpat_", r"shpat_[0-9a-f]{32}"),
    ("dop_v1_", r"dop_v1_[0-9a-f]{64}"),
    ("dapi", r"dapi[0-9a-f]{32}"),
    ("sk_", r"(?:pc)?sk_(?=\w{0,40}?[A-Za-z0-9]{24})\w{32,}"),
    ("ntn_", r"ntn_[A-Za-z0-9]{40,}"),
    ("lin_api_", r"lin_api_[A-Za-z0-9]{32,}"),
    ("sbp_", r"sbp_[0-9a-f]{40}"),
    ("dckr_pat_", r"dckr_pat_[\w-]{24,}"),
    ("atatt3", r"ATATT3[\w=-]{80,}"),
    ("age-secret-key-", r"AGE-SECRET-KEY-1[0-9A-Z]{40,}"),
    ("hvs.", r"hvs\.[\w-]{24,}"),
    ("sg.", r"SG\.[\w-]{20,24}\.[\w-]{39,}"),
    (".eyj", r"eyJ(?<![\w-]eyJ)[\w-]{8,}+\.eyJ[\w-]{2,}+\.[\w-]*"),
    (
        "private key",
        r"-----BEGIN [A-Z ]{0,20}PRIVATE KEY(?: BLOCK)?-----(?s:.*?)(?:-----END [A-Z ]{1,40}-----|\Z)",
    ),
    ("hooks.slack.com", r"hooks\.slack\.com/(?:services|workflows|triggers)/([\w/]{20,})"),
    # requests and urllib3 name the host apart from the path.
    ("/services/t", r"/services/(T[A-Z0-9]{8,12}/B[A-Z0-9]{8,12}/[A-Za-z0-9]{20,})"),
    ("/api/webhooks/", r"webhooks/\d{15,22}/([\w-]{40,})"),
    ("/bot", r"/bot(\d{6,12}:[\w-]{30,})"),
    (
        "bearer",
        r"(?i:bearer)(?:[ \t]{1,4}|\+)((?=[\w.~+/-]{0,40}?[\d_]|[\w-]{15}|[A-Z-]{8})[\w.~+/-]{6,}=*)(?<!\.)",
    ),
    (
        "basic ",
        r"Basic ((?=[A-Za-z0-9+/]{0,40}?(?:[a-z][A-Z]{2}|[a-z]\d[A-Za-z]))(?:[\w+/=]{4}){3,}+)(?![\w+/])",
    ),
    # A key that was read with its line break: the client quotes it, and does not name the header.
    ("header value", rf"(?:Illegal|Invalid|\) in) header value:? {_QUOTED}"),
    ("auth=(", rf"auth=\({QUOTE}[\w.@+-]{{0,64}}{QUOTE}, ?{_QUOTED}"),
    ("cookies={", rf"cookies=\{{((?={QUOTE})[^{{}}\n]++)"),
    ("identified by", rf"(?i:identified by) {_QUOTED}"),
    ("@tcp(", r":([^\s:@]{1,128}+)@tcp\("),
    ("oracle:thin:", r"thin:\w{1,64}/([^\s@]{1,128}+)@"),
    ("curl", rf"(?:-u|--user){_GAP}[\w.@-]{{1,64}}:{_ARGUMENT}"),
    ("mysql", rf"mysql(?={_UP_TO}--?[uh]){_UP_TO}-p(?![\d:]+\s){_ARGUMENT}"),
    ("sshpass", rf"sshpass{_GAP}-p{_GAP}{_ARGUMENT}"),
    ("redis-cli", rf"redis-cli{_UP_TO}-a{_GAP}{_ARGUMENT}"),
    ("docker", rf"docker{_GAP}login{_UP_TO}-p{_GAP}{_ARGUMENT}"),
)
_URL_PASSWORD = r"""[^\s/\\:"'<>]{0,128}:(?!\d{1,5}[/?#])([^\s/\\"<>]+|[^\s\\"'<>@:]{1,128})@(?=[\w\[/])"""
IN_URLS = (
    ("://", "://" + _URL_PASSWORD),
    (":\\/\\/", r":\\/\\/" + _URL_PASSWORD),
    ("://", r"://([\w-]{20,}+)(?::|:x-oauth-basic)?@"),
    *(
        (
            f"{name}=",
            rf"{name}=(?:(?<=[?&;]{name}=)|(?<=amz-{name}=)|(?<=goog-{name}=))([\w%+/=.~-]{{{least},}})",
        )
        for name, least in (("key", 16), ("sig", 12), ("signature", 12), ("code", 20), ("appid", 24))
    ),
    ("sessionid=", r"sessionid=([\w%.:-]{16,})"),
    ("session=", r"session=((?=[a-z%.:_-]{0,40}\d)[\w%.:-]{16,})"),
    ("pwd=", r"pwd=(?:(?<=[;?&]pwd=)|(?<=; pwd=)|(?=[^;\s]{1,128}+; ?\w{1,20}=))([^;\s\"'/$][^;\s\"']*)"),
)

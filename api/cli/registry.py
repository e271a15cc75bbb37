"""Every command, in the order of the help. A command's module is imported only when it is used."""

# heading: {command: "module:function"}. A command of two words, such as "token create", is a subcommand.
COMMANDS: dict[str, dict[str, str]] = {
    "Get runs in": {
        "demo": "demo:demo",
        "import": "intake:import_",
        "append": "intake:append",
        "send": "work:send",
    },
    "Read runs": {
        "ui": "console:ui",
        "runs": "runs:runs",
        "search": "search:search",
        "show": "show:show",
        "why": "why:why",
        "diff": "diff:diff",
        "usage": "usage:usage",
        "state": "runs:state",
        "events": "events:events",
        "tail": "service:tail",
        "transcript": "runs:transcript",
    },
    "Act on a run": {
        "decide": "people:decide",
        "withdraw": "people:withdraw",
        "receipt": "people:receipt",
        "cancel": "people:cancel",
        "reopen": "people:reopen",
        "fork": "people:fork",
        "reclassify": "people:reclassify",
        "label": "labels:label",
    },
    "Prove and erase": {
        "verify": "proof:verify",
        "seal": "proof:seal",
        "export": "proof:export",
        "adopt": "proof:adopt",
        "erase": "erasure:erase",
        "hold": "erasure:hold",
    },
    "Operate": {
        "work": "work:work",
        "replay": "replay:replay",
        "serve": "service:serve",
        "notify": "notify:notify",
        "token create": "service:create_token",
        "token list": "service:list_tokens",
        "token revoke": "service:revoke_token",
        "migrate": "migrate:migrate",
        "distribute": "migrate:distribute",
        "rebuild": "proof:rebuild",
    },
}

# The help of each first word that has subcommands.
GROUPS: dict[str, str] = {
    "token": "Create, list and revoke the server's tokens.",
}

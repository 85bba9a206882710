shares: {workspace: "root:shares"}
